"""An output as its users read it: the tables with DuckDB, and the tars with tarfile."""

from pathlib import Path

import duckdb

from tests.support.corpus import read_tar, write_tar


def table_rows(output, where="true"):
    with duckdb.connect() as database:
        files = [str(path) for path in sorted(Path(output).glob("[!_]*.parquet"))]
        found = database.read_parquet(files).filter(where)
        return [dict(zip(found.columns, row, strict=True)) for row in found.fetchall()]


def members_in(output):
    tars = sorted(Path(output).glob("[!_]*.tar"))
    return {name: data for tar in tars for name, data in read_tar(tar).items()}


def keys_in(output):
    return list(dict.fromkeys(name.partition(".")[0] for name in members_in(output)))


def edit_tar(path, changes):
    """A member whose new value is None is left out."""
    members = {**read_tar(path), **changes}
    write_tar(path, {name: data for name, data in members.items() if data is not None})


def write_list(path, *entries):
    path.write_text("".join(f"{entry}\n" for entry in entries))
    return path


def short_index(sample):
    """A `--filter`."""
    assert sample["__shard__"] == f"00{sample['__key__'][:3]}.tar"
    return "late" if b"0005" in sample["txt"] else None


def broken_filter(sample):
    return sample["no such field"]
