"""Forms for GPUs and TPUs. None has yet run on one: they are tested on a CPU, and by lowering."""
