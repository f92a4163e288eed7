from forerun.cli.output import print_result
from forerun.settings.commands import PrepareSettings

SETTINGS = PrepareSettings


def run(settings: PrepareSettings, as_json: bool) -> None:
    from forerun.commands.prepare import prepare
    from forerun.data.corpus.summary import describe

    summary = prepare(settings)
    lines = [describe(summary)]
    if summary["data_dir"]:
        lines.append(f"The token store is in {summary['data_dir']}")
    if files := summary.get("tfrecord_files"):
        where = files[0] + (f" and {len(files) - 1} more" if len(files) > 1 else "")
        lines.append(f"Recipe {summary['recipe']}: {summary['examples']:,} examples are in {where}")
    print_result(summary, as_json, *lines)
