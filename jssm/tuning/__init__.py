"""What `jssm tune` runs: `examples` are packed into `batches`, on which `training` moves one of `methods`."""
