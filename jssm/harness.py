"""jssm as a model of lm-evaluation-harness. `python -m jssm.harness` runs the harness with it."""

import itertools
import logging
import random
from collections.abc import Iterable, Iterator
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import DEFAULT_MAX_LENGTH, normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from jssm.engine.encoding import common_length
from jssm.engine.engine import Engine
from jssm.engine.outputs import NOT_FINITE
from jssm.engine.requests import SAMPLING, Completion, Job, Request, Score, joined, require_known
from jssm.errors import ModelError
from jssm.formats.gguf.origin import origin_of
from jssm.states import abstract_state, caches_of
from jssm.text import StreamDecoder
from jssm.text.vocabulary import tokenizer_digest

Pair = tuple[list[int], list[int]]
"""The tokens of a context and of its continuation."""

IGNORED_KEYS = "use_cache", "pad_token_id", "skip_special_tokens", "spaces_between_special_tokens"
"""Generation keys that only steer other back ends' plumbing."""

logger = logging.getLogger(__name__)


@register_model("jssm")
class HarnessModel(TemplateLM):
    """`pretrained`, or `model`, is a GGUF file. The rest are the `hf` back end's arguments, or `Engine`'s."""

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        model: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        seed: int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        device: str | None = None,  # JAX chooses it
        dtype: str | None = None,  # the file's own types are used
        trust_remote_code: bool = False,  # none is ever run
        **options: Any,
    ) -> None:
        super().__init__()
        if not (source := pretrained or model) or (pretrained and model):
            raise ValueError("name one GGUF file, as in --model_args pretrained=model.gguf")
        # The harness passes a batch size of 1 unless told otherwise, and it changes no result.
        rows = int(batch_size) if batch_size and str(batch_size).isdecimal() and int(batch_size) > 1 else None
        self.engine = Engine(source, batch_size=rows or max_batch_size, **options)
        self.max_length, self.max_gen_toks = max_length or self._usual_length(), max_gen_toks
        self._add_bos, self._prefix_id = add_bos_token, prefix_token_id
        self._seeds = random.Random(
            random.getrandbits(32) if seed is None else seed
        )  # --seed sets the global one
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_variables = (chat_template_args or {}) | thinking
        if enable_thinking and think_end_token is None:
            raise ValueError(
                "enable_thinking needs think_end_token, so that reasoning is not taken for the answer"
            )
        is_id = isinstance(think_end_token, int)
        self._think_end = self._spelling([think_end_token]) if is_id else think_end_token  # type: ignore[list-item]

    @property
    def eot_token_id(self) -> int | None:
        return self.engine.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int | None:
        choices = self._prefix_id, self.engine.tokenizer.bos_id, self.eot_token_id
        return next((token for token in choices if token is not None), None)

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps the prompts that it has framed under this name."""
        digest = tokenizer_digest(
            self.engine.tokenizer.vocabulary.metadata, self.engine.tokenizer.chat_template
        )
        return f"jssm-{digest}-{utils.hash_string(repr(self._template_variables))[:8]}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.engine.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return self.engine.tokenizer.render_chat(chat_history, **self._template_variables | ending)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        """Spellings of control tokens are read as such, since tasks and chat templates arrive as text."""
        tokenizer = self.engine.tokenizer
        ids = tokenizer.encode(string, add_bos=False, parse_special=True)
        choices = add_special_tokens, self._add_bos, tokenizer.add_bos
        wants_bos = next(choice for choice in choices if choice is not None)
        if wants_bos and tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
            return [tokenizer.bos_id, *ids]
        return ids

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        """A token that spans the join is the continuation's, which would otherwise get it for nothing."""
        whole = self.tok_encode(context + continuation)
        given = common_length(self.tok_encode(context.rstrip()), whole)
        return whole[:given] or self._prefix(), whole[given:]

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
        **_: object,
    ) -> list[tuple[float, bool]]:
        scores, answers = self._scores((context, text) for _, context, text in requests), []
        for key, *_ in tqdm(requests, "Running loglikelihood requests", disable=disable_tqdm):
            score = next(scores)
            answers.append((score.logprob, score.greedy))
            self.cache_hook.add_partial("loglikelihood", key, answers[-1])
        return answers

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Score each text in windows of `max_length`, each of which starts from the empty state."""
        windows = [self._windows(request.args[0]) for request in requests]
        scores, totals = self._scores(itertools.chain.from_iterable(windows)), []
        bar = tqdm(requests, "Running loglikelihood_rolling requests", disable=disable_tqdm)
        for request, own in zip(bar, windows, strict=True):
            totals.append(sum((score.logprob for score in itertools.islice(scores, len(own))), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        asked = [self._request(*request.args) for request in requests]
        answers = [""] * len(requests)
        with tqdm(desc="Running generate_until requests", total=len(requests), disable=disable_tqdm) as bar:
            for index, whole in joined(self.engine.run_jobs(self.engine.prepare(each) for each, _ in asked)):
                if whole:
                    answers[index] = self._answer(whole, until=asked[index][1])
                    self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
                    bar.update()
        return answers

    def _windows(self, text: str) -> list[Pair]:
        tokens, start = self.tok_encode(text), self._prefix()[0]
        windows = utils.get_rolling_token_windows(tokens, start, self.max_length, context_len=1)
        return list(map(utils.make_disjoint_window, windows))

    def _scores(self, pairs: Iterable[Pair]) -> Iterator[Score]:
        def job(context: list[int], text: list[int]) -> Job:
            if len(text) > self.max_length:
                raise ValueError(f"a continuation of {len(text)} tokens exceeds max_length={self.max_length}")
            return self.engine.prepare_score(text, self._last(context, self.max_length + 1 - len(text)))

        for score in self.engine.run_in_order(job(*pair) for pair in pairs):
            if score.logprob != score.logprob:
                raise ModelError(NOT_FINITE)
            yield score

    def _request(self, context: str, given: dict[str, Any]) -> tuple[Request, list[str]]:
        """Give the request for a task's generation keys, and the strings that end its answer."""
        keys: dict[str, Any] = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        keys = {name: value for name, value in keys.items() if value is not None and name not in IGNORED_KEYS}
        more = keys.pop("stop", [])
        until = [text for text in (*keys.pop("until"), *([more] if isinstance(more, str) else more)) if text]
        if keys.pop("num_beams", 1) != 1:
            raise ValueError("jssm has no beam search: pass --gen_kwargs num_beams=1")
        if (limit := keys.pop("max_gen_toks")) >= self.max_length:
            raise ValueError(
                f"max_gen_toks={limit} leaves no room for a prompt in max_length={self.max_length}"
            )
        tokens = self._last(self.tok_encode(context), self.max_length - limit) or self._prefix()
        if "max_length" in keys:  # transformers' key, which counts the prompt
            limit = max(keys.pop("max_length") - len(tokens), 0)
        keys["temperature"] = float(keys.get("temperature", 1.0)) if keys.pop("do_sample") else 0.0
        keys["top_k"] = max(keys.get("top_k", 0), 0)  # vLLM writes -1 for all
        require_known(keys, (*SAMPLING, "seed"))
        stop = [] if self._think_end else until  # reasoning may hold them
        settings = {"max_new_tokens": limit, "stop": stop, "seed": self._seeds.getrandbits(32)}
        return Request(tokens, **settings | keys), until

    def _answer(self, completion: Completion, until: list[str]) -> str:
        if completion.error:
            raise ModelError(completion.error)
        text, tokenizer = (
            postprocess_generated_text(completion.text, until, self._think_end),
            self.engine.tokenizer,
        )
        for token in filter(tokenizer.is_control, completion.tokens):
            text = text.replace(self._spelling([token]), "")
        return text

    def _spelling(self, tokens: list[int]) -> str:
        return StreamDecoder(self.engine.tokenizer).feed(tokens, final=True)

    def _prefix(self) -> list[int]:
        if self.prefix_token_id is None:
            raise ValueError("this model has no BOS or EOS token to start from: give prefix_token_id")
        return [self.prefix_token_id]

    def _last(self, context: list[int], count: int) -> list[int]:
        if len(context) > count:
            logger.warning(
                "A context of %d tokens is cut to its last %d: see max_length.", len(context), count
            )
        return context[-count:]

    def _usual_length(self) -> int:
        """Give the trained length, as the `hf` back end does. A model without attention states none."""
        model = self.engine.model
        keys = origin_of(model).metadata
        stated = keys.get(keys.get("general.architecture", str) + ".context_length", int, 0)
        return stated if stated and caches_of(abstract_state(model, None, None)) else DEFAULT_MAX_LENGTH


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
