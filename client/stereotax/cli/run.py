"""`stereotax run`: run a spec file and print its tables."""

from argparse import Namespace

from stereotax.cli.options import open_lab
from stereotax.io.spec_files import read_spec
from stereotax_data.prompt_files import read_prompts
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.job_kinds import parse_request

_MAX_PRINTED_ROWS = 60


def run_spec_file(arguments: Namespace) -> None:
    spec = read_spec(arguments.spec)
    if arguments.model:
        spec["model"] = arguments.model
    if arguments.prompts:
        spec["prompts"] = read_prompts(arguments.prompts, columns=arguments.columns)
    elif arguments.columns:
        raise InvalidSpec("--column: applies to the file of --prompts; give one, or remove it")
    experiment = parse_request(spec)
    with open_lab(arguments) as lab:
        result = lab.run(experiment)
    for name, table in result.items():
        rows = table.to_string(index=False, max_rows=_MAX_PRINTED_ROWS, max_colwidth=60)
        print(f"{name} ({len(table):,} rows)\n{rows}\n")
    print(f"job {result.id}")
    if arguments.out:
        result.save(arguments.out, arguments.format)
        print(f"saved in {arguments.out}")
