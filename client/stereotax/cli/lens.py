"""`stereotax lens`. Standard output has only the artifact id, for scripts to capture."""

import sys
from argparse import Namespace

from stereotax.cli.options import open_lab
from stereotax.cli.tables import print_table
from stereotax.lab import Lab
from stereotax.lenses.lens import Lens, format_agreement, format_kind, format_layers
from stereotax_data.stimuli import read_passages
from stereotax_schemas.errors import InvalidSpec


def manage_lenses(arguments: Namespace) -> None:
    with open_lab(arguments) as lab:
        if arguments.action == "list":
            if lenses := lab.lenses(arguments.model, arguments.shared):
                print_table([_format_lens(lens) for lens in lenses])
            else:
                print("no lenses")
        elif arguments.action == "save":
            lab.lens(arguments.lens).save(arguments.file)
            print(f"saved as {arguments.file}", file=sys.stderr)
        else:
            lens = _LENS_FACTORIES[arguments.action](lab, arguments)
            print(lens, file=sys.stderr)
            print(lens.artifact)


def _fit_lens(lab: Lab, arguments: Namespace) -> Lens:
    texts = read_passages(arguments.texts, arguments.columns).texts
    if (arguments.prompts or 0) > len(texts):
        raise InvalidSpec(
            f"--prompts: {arguments.prompts} is more than the {len(texts)} texts; lower it, or "
            "give more with --texts"
        )
    texts = texts[: arguments.prompts]
    lens = lab.fit_lens(
        arguments.model,
        texts,
        arguments.layers,
        arguments.max_tokens,
        arguments.skip_first,
        bos=arguments.bos,
    )
    if skipped_count := len(texts) - (lens.n_prompts or 0):
        print(f"{skipped_count} of {len(texts)} texts were too short to use", file=sys.stderr)
    return lens


def _load_lens(lab: Lab, arguments: Namespace) -> Lens:
    return lab.load_lens(arguments.source, arguments.model, arguments.filename, arguments.revision)


def _merge_lenses(lab: Lab, arguments: Namespace) -> Lens:
    first, *others = map(lab.lens, arguments.lenses)
    return first.merge(*others)


def _create_control(lab: Lab, arguments: Namespace) -> Lens:
    lens = lab.lens(arguments.lens)
    create_control = lens.random_control if arguments.control == "random" else lens.permuted_control
    return create_control(arguments.seed)


_LENS_FACTORIES = {
    "fit": _fit_lens,
    "load": _load_lens,
    "merge": _merge_lenses,
    "control": _create_control,
}


def _format_lens(lens: Lens) -> dict[str, str]:
    return {
        "id": lens.artifact,
        "kind": format_kind(lens.info),
        "layers": format_layers(lens.info),
        "prompts": str(lens.n_prompts or ""),
        "tokens": str(lens.info.max_tokens or ""),
        "agreement": format_agreement(lens.info),
        "model": lens.info.model or "",
    }
