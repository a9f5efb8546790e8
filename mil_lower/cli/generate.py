"""`mil-lower generate`."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from mil_lower.cli.common import Result, command, runtime_flags
from mil_lower.cli.values import WholeNumber

if TYPE_CHECKING:
    from mil_lower.converters.token_rules import TokenRules
    from mil_lower.generation.chat import Conversation
    from mil_lower.generation.sampling import Sampling
    from mil_lower.generation.text import Tokenizer
    from mil_lower.generation.writer import Writer
    from mil_lower.package.reading import SavedPackage
    from mil_lower.runtime.model import Model


def _token_ids(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"[0-9]{1,18}([\s,]+[0-9]{1,18})*", text.strip(" [],")):
        raise click.BadParameter(f"'{text}' is not a list of token ids such as 1,2,3")
    if re.search("[0-9],0[0-9]", text):
        raise click.BadParameter(f"in '{text}' a comma seems to mark thousands: write each id without one")
    return [int(token) for token in re.findall("[0-9]+", text)]


@command
@click.argument("package")
@click.option("--prompt", metavar="TEXT", help="The text to continue, or with --chat the user's message.")
@click.option("--ids", metavar="1,2,3", callback=_token_ids, help="The prompt as token ids. Needs no tokenizer.")
@click.option("--audio", metavar="FILE", help="A recording to transcribe, with Whisper.")
@click.option("--language", metavar="CODE", help="The language of --audio, or the one to translate into.")
@click.option("--chat", is_flag=True, help="Use the model's chat template. Without --prompt, hold a conversation.")
@click.option("--system", metavar="TEXT", help="A system prompt. Implies --chat.")
@click.option(
    "--max-tokens",
    type=WholeNumber(click.IntRange(0, sys.maxsize)),
    metavar="N",
    help="The most new tokens. By default the checkpoint's limit, or else 64 for a decoder without --chat.",
)
@click.option("--temperature", type=float, metavar="T", help="Sample, with the logits divided by T.")
@click.option("--top-k", type=int, metavar="K", help="Sample among the K likeliest tokens. 0 is all.")
@click.option("--top-p", type=float, metavar="P", help="Sample among the likeliest tokens that together have P.")
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), metavar="N", help="Sample, the same way on each run.")
@click.option(
    "--tokenizer", metavar="PATH|ID", help="A tokenizer.json, its folder or a Hugging Face id. By default, the model's."
)
@runtime_flags
def generate(
    package: str,
    prompt: str | None,
    ids: list[int] | None,
    audio: str | None,
    language: str | None,
    chat: bool,
    system: str | None,
    max_tokens: int | None,
    tokenizer: str | None,
    runtime: str,
    compute_units: str | None,
    as_json: bool,
    **sampling_flags: Any,
) -> Result:
    """Continue a prompt, chat or transcribe with PACKAGE, a converted language model.

    It takes the likeliest token that the checkpoint's rules allow. With --temperature, --top-k, --top-p or --seed it
    samples, and the settings that you leave out are the checkpoint's.
    """
    from mil_lower.generation.chat import Conversation
    from mil_lower.generation.decoding import Session
    from mil_lower.generation.sampling import Sampler, likeliest, manifest_with_rules
    from mil_lower.generation.writer import Writer
    from mil_lower.graph.errors import InvalidError
    from mil_lower.package.reading import read_package
    from mil_lower.runtime.model import Model

    chat = chat or system is not None
    if chat and ids is not None:
        raise InvalidError("a chat takes text, not --ids: give the message as --prompt TEXT")
    saved, as_text = read_package(package), ids is None or tokenizer is not None
    manifest = manifest_with_rules(saved)
    if manifest and (facts := manifest.encoder_decoder):
        from mil_lower.cli.generate_encoded import Generation, Source

        source, sampling = Source(prompt, ids, audio, language, chat), _sampling(saved, sampling_flags)
        source.check(facts)
        found = _tokenizer(saved, tokenizer, as_text, facts.rules)
        model = Model(saved, runtime, compute_units)
        generation = Generation(model, facts, found, as_text, sampling, max_tokens, as_json)
        return _result(generation.run(source), model, sampling)
    if audio is not None or language is not None:
        raise InvalidError(f"--audio and --language are for encoder-decoders such as Whisper, and {package} is none")
    if not chat and (prompt is None) == (ids is None):
        raise InvalidError("give the prompt either as --prompt TEXT or as --ids 1,2,3, or start a --chat")
    if manifest is None or (decoder := manifest.decoder) is None:
        raise InvalidError(
            f"{package} was not converted from a language-model checkpoint: call it with `mil-lower run`"
        )
    sampling = _sampling(saved, sampling_flags)
    found = _tokenizer(saved, tokenizer, as_text, decoder.rules, decoder.tokenizer)
    conversation = Conversation(found, system) if found and chat else None
    if found and prompt is not None and not chat:
        ids = found.encode(prompt)

    model = Model(saved, runtime, compute_units)
    writer = Writer(
        Session(model, decoder),
        decoder,
        found,
        as_text,
        Sampler(sampling) if sampling else likeliest,
        max_tokens,
        show=lambda piece: None if as_json else click.echo(piece, nl=False),
        remark=lambda line: click.echo(line, err=True),
    )
    if conversation is None:
        data = asdict(writer.continuation(ids or []))
    elif prompt is not None:
        data = asdict(writer.answer(conversation, prompt))
    else:
        data = {"turns": list(_converse(writer, conversation))}
    return _result(data, model, sampling)


def _result(data: dict[str, Any], model: Model, sampling: Sampling | None) -> Result:
    settings = {"runtime": model.runtime, "compute_units": model.compute_units}
    return Result(data | settings | {"sampling": asdict(sampling) if sampling else None}, "")


def _tokenizer(
    package: SavedPackage,
    given: str | None,
    as_text: bool,
    rules: TokenRules,
    recorded: Mapping[str, str] | None = None,
) -> Tokenizer | None:
    """With --ids, the package's own is still needed to find stop strings."""
    from mil_lower.converters.checkpoint.tokenizer_files import TOKENIZER_CONFIG
    from mil_lower.generation.text import find_tokenizer

    is_needed = as_text or (rules.stop_strings and TOKENIZER_CONFIG in package.tokenizer_files())
    return find_tokenizer(package, given, recorded) if is_needed else None


def _sampling(package: SavedPackage, flags: dict[str, Any]) -> Sampling | None:
    from mil_lower.generation.sampling import Sampling, stored_settings

    if all(value is None for value in flags.values()) or flags["temperature"] == 0:
        return None
    return Sampling.of(stored_settings(package), **flags)


def _converse(writer: Writer, conversation: Conversation) -> Iterator[dict[str, Any]]:
    """On a terminal, a message that is refused does not end the conversation."""
    from mil_lower.graph.errors import InvalidError

    on_terminal = sys.stdin.isatty()
    if on_terminal:
        writer.remark("Type a message and press Enter. Ctrl-D ends the conversation.")
    for question in filter(None, map(str.strip, _typed_lines() if on_terminal else _piped_lines())):
        try:
            yield {"prompt": question} | asdict(writer.answer(conversation, question))
        except InvalidError as error:
            if not on_terminal:
                raise
            writer.remark(f"error: {error}")
        writer.show("\n")


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401  With it, `input` has editing, history, and lines of any length.

    while True:
        try:
            yield input("> ")
        except EOFError:
            return


def _piped_lines() -> Iterator[str]:
    """A byte that is not UTF-8 is kept, so that the message which holds it is refused."""
    return iter(io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", errors="surrogateescape"))
