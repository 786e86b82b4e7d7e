"""jssm as a model of lm-evaluation-harness. `python -m jssm.harness` runs the harness with it."""

import itertools
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from jssm import Engine, Request


@register_model("jssm")
class HarnessModel(TemplateLM):
    """`model` is a GGUF file, and the options are those of `Engine`."""

    def __init__(
        self,
        model: str,
        max_gen_toks: int = 256,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._seeds = itertools.count()  # so that the repeats of a sampled request differ
        # The harness passes a batch size of 1 unless told otherwise. It changes no result, so Engine chooses.
        self.engine, self._max_gen_toks = Engine(model, batch_size=max_batch_size, **options), max_gen_toks

    @property
    def eot_token_id(self) -> int | None:
        return self.engine.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int | None:
        return self.eot_token_id if self.engine.tokenizer.bos_id is None else self.engine.tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.engine.tokenizer.encode(
            string, add_bos=None if add_special_tokens is not False else False
        )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        scores = self.engine.score([text for *_, text in requests], [context for _, context, _ in requests])
        return [(score.logprob, score.greedy) for score in scores]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Each text in one pass, however long: a recurrent model needs no windows."""
        texts = [self.tok_encode(request.args[0], add_special_tokens=False) for request in requests]
        return [score.logprob for score in self.engine.score(texts, [""] * len(texts))]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        asked = [Request(request.args[0], **self._settings(**request.args[1])) for request in requests]
        return [completion.text for completion in self.engine.generate(asked)]

    def _settings(
        self, until: Any = (), do_sample: bool | None = None, temperature: float | None = None, **others: Any
    ) -> dict[str, Any]:
        limit = others.pop("max_gen_toks", self._max_gen_toks)
        temperature = (
            0.0 if do_sample is False else float(bool(do_sample)) if temperature is None else temperature
        )
        return {
            "stop": until,
            "max_new_tokens": limit,
            "temperature": temperature,
            "seed": next(self._seeds),
        } | others


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
