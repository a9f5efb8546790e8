"""`mil-lower generate`."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mil_lower.cli.common import Result, command, runtime_flags, speech_flags
from mil_lower.cli.values import WholeNumber

if TYPE_CHECKING:
    from mil_lower.generation.chat import Conversation
    from mil_lower.generation.writer import Writer
    from mil_lower.workflow.data import Workflow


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
@click.option("--audio", metavar="FILE", help="A recording to transcribe, with Whisper or Moonshine.")
@speech_flags
@click.option("-o", "--output", metavar="FILE", help="An .srt or .vtt file for the subtitles of --audio.")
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
@click.option("--function", metavar="NAME", help="Which model writes, in a package of several, such as an adapter.")
@runtime_flags
def generate(
    package: str,
    prompt: str | None,
    ids: list[int] | None,
    audio: str | None,
    language: str | None,
    task: str | None,
    timestamps: bool,
    output: str | None,
    chat: bool,
    system: str | None,
    max_tokens: int | None,
    tokenizer: str | None,
    function: str | None,
    runtime: str,
    compute_units: str | None,
    as_json: bool,
    **sampling_flags: Any,
) -> Result:
    """Continue a prompt, chat or transcribe with PACKAGE, a converted language model.

    It takes the likeliest token that the checkpoint's rules allow. With --temperature, --top-k, --top-p or --seed it
    samples, and the settings that you leave out are the checkpoint's.
    """
    from mil_lower.answering.listening import pieces_of
    from mil_lower.cli.subtitles import Cue, is_subtitle_file, save_subtitles
    from mil_lower.converters.checkpoint.tokenizer_files import TOKENIZER_CONFIG
    from mil_lower.generation.chat import Conversation
    from mil_lower.generation.sampling import Sampler, Sampling, stored_settings
    from mil_lower.generation.text import find_tokenizer
    from mil_lower.generation.transcripts import transcribe
    from mil_lower.generation.writer import Writer
    from mil_lower.graph.errors import InvalidError
    from mil_lower.package.reading import read_package
    from mil_lower.package.signatures import record_of
    from mil_lower.runtime.model import Model, interpreter_for
    from mil_lower.workflow.audio import Audio
    from mil_lower.workflow.interpreter import likeliest

    chat = chat or system is not None
    if audio is None and (task or timestamps or output):
        raise InvalidError("--task, --timestamps and -o are for a recording: give it as --audio FILE")
    if output and (not is_subtitle_file(output) or Path(output).is_dir()):
        raise InvalidError(f"{output}: subtitles need a file whose name ends in .srt or .vtt")
    if chat and ids is not None:
        raise InvalidError("a chat takes text, not --ids: give the message as --prompt TEXT")
    saved, as_text = read_package(package), ids is None or tokenizer is not None
    record = record_of(saved, function)
    if (stage := (workflow := record.workflow).generate) is None:
        raise InvalidError(
            f"{package} was not converted from a language-model checkpoint: call it with `mil-lower run`"
        )
    _check_flags(workflow, (prompt is not None) + (ids is not None), audio, language, chat)
    samples = any(value is not None for value in sampling_flags.values()) and sampling_flags["temperature"] != 0
    sampling = Sampling.of(stored_settings(saved, function), **sampling_flags) if samples else None
    # With --ids, the package's own tokenizer is still needed to find stop strings.
    is_needed = as_text or (stage.rules.stop_strings and TOKENIZER_CONFIG in saved.tokenizer_files(record.name))
    found = find_tokenizer(saved, tokenizer, function) if is_needed else None
    conversation = Conversation(found, system, stage.sight) if found and chat else None
    if found and prompt is not None and not chat:
        ids = found.encode(prompt)

    model, choose = Model(saved, runtime, compute_units, function), Sampler(sampling) if sampling else likeliest
    writer = Writer(interpreter_for(model, function), found, choose, stage.rules, max_tokens, as_text)
    writer.remark = lambda line: click.echo(line, err=True)
    if audio is not None:
        recording = pieces_of(audio, next(iter(workflow.media(Audio).values())).rate)
        data = _shown(writer, transcribe(writer, recording, language, task, timestamps or bool(output)), as_json)
        if output:
            save_subtitles(Path(output), [Cue(**segment) for segment in data["segments"] if segment["text"]])
    elif conversation is None:
        data = _shown(writer, writer.reply(ids or [], language), as_json)
    elif prompt is not None:
        data = _shown(writer, writer.turn(conversation, prompt), as_json)
    else:
        data = {"turns": list(_converse(writer, conversation, as_json))}
    settings = {"runtime": model.runtime, "compute_units": model.compute_units}
    return Result(data | settings | {"sampling": asdict(sampling) if sampling else None}, "")


def _check_flags(workflow: Workflow, prompts: int, audio: str | None, language: str | None, chat: bool) -> None:
    from mil_lower.graph.errors import InvalidError
    from mil_lower.workflow.audio import Audio
    from mil_lower.workflow.picture import Picture

    if workflow.calls and workflow.media(Picture):
        raise InvalidError("this package reads a picture: call it with `mil-lower run --inputs FILE`")
    hears = bool(workflow.media(Audio))
    if chat and workflow.calls:
        wanted = "--audio FILE" if hears else "--prompt TEXT"
        raise InvalidError(f"this package is an encoder-decoder, which cannot chat: give it just {wanted}")
    if hears and (audio is None or prompts):
        raise InvalidError("this package transcribes speech, and takes no prompt: give it --audio FILE")
    if not workflow.calls and (audio, language) != (None, None):
        raise InvalidError("--audio and --language are for encoder-decoders such as Whisper, and this package is none")
    if not hears and audio is not None:
        raise InvalidError("--audio is for Whisper, and this package reads text: give it --prompt TEXT")
    if not hears and not chat and prompts != 1:
        or_chat = "" if workflow.calls else ", or start a --chat"
        raise InvalidError(f"give the prompt either as --prompt TEXT or as --ids 1,2,3{or_chat}")


def _shown(writer: Writer, pieces: Iterator[str], as_json: bool) -> dict[str, Any]:
    """Prints the text as it comes, and returns the data for --json."""
    for piece in pieces:
        if not as_json:
            click.echo(piece, nl=False)
    return asdict(writer.last)


def _converse(writer: Writer, conversation: Conversation, as_json: bool) -> Iterator[dict[str, Any]]:
    """On a terminal, a message that is refused does not end the conversation."""
    from mil_lower.graph.errors import InvalidError

    on_terminal = sys.stdin.isatty()
    if on_terminal:
        writer.remark("Type a message and press Enter. Ctrl-D ends the conversation.")
    for question in filter(None, map(str.strip, _typed_lines() if on_terminal else _piped_lines())):
        try:
            yield {"prompt": question} | _shown(writer, writer.turn(conversation, question), as_json)
        except InvalidError as error:
            if not on_terminal:
                raise
            writer.remark(f"error: {error}")
        if not as_json:
            click.echo()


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
