"""Notes a run's data and code, and refuses to pass it off as trained with others."""

import dataclasses
import datetime
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from omnistvg_jax.core import code_copies, hosts, outputs, storage, versions
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.checkpoints import Checkpoints, CorruptCheckpointError
from omnistvg_jax.formats.run_record import RunRecord
from omnistvg_jax.formats.workdir import Workdir, changed_code
from omnistvg_jax.models import registry
from omnistvg_jax.pipelines import holdout, sources
from omnistvg_jax.pipelines.holdout import SeenVideos, VideoSet
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Task

Splits = Mapping[str, Split]
_PARTS = {"records": "records", "labels": "labels", "videos": "video files"}


def recall(workdir: Workdir) -> RunRecord | None:
    """Returns the run's record. For a run that has none, it looks for the data that it had."""
    if record := workdir.record():
        return record
    checkpoints, config = Checkpoints(workdir.checkpoints), workdir.stored_config()
    for step in reversed(checkpoints.steps()):
        try:
            digest = checkpoints.about(step)["data"]
        except CorruptCheckpointError:
            continue
        saved = epath.Path(workdir.checkpoints / str(step) / "about/metadata").stat().mtime
        if splits := _prepared_for(config, digest, saved):
            return of_data(splits, None)
        return RunRecord(data={"train": {"records": digest}}, trained=(), validated=())
    return None


def _prepared_for(config: ConfigDict, digest: str, saved: float) -> Splits | None:
    """Versions that differ only in their boxes have one digest, so the dates choose among them."""
    data, found = registry.data_config(config), []
    builder, share = sources.builder_class(data), data.val_fraction or data.held_out
    for whole in builder.index(data).every_version(builder.SUMMARY):
        for splits in ({"train": whole}, holdout.split_train_val_by_count(whole, share)):
            if splits["train"].digest() == digest:
                metadata = epath.Path(whole.annotation_path.parents[1] / "metadata.json")
                found.append((metadata.stat().mtime, splits))
    earlier = [one for one in found if one[0] <= saved]
    return max(earlier or found, key=lambda one: one[0])[1] if found else None


def sides(record: RunRecord | None) -> SeenVideos:
    return (
        SeenVideos(VideoSet(record.trained), VideoSet(record.validated)) if record else SeenVideos()
    )


def open_split(
    workdir: Workdir, task: Task, name: str, long_videos: str
) -> tuple[Split, SeenVideos | None]:
    """Opens a split as that run divides it. Also returns the run's videos, if they are known."""
    share = sources.holdout_fraction(task.data()) * (name in ("train", "val"))
    whole = sources.open_train_before_holdout(task.data()) if share else None
    record = hosts.gather(recall(workdir))[0]
    if record and record.trained:
        return task.open(name, long_videos, known := sides(record)), known
    if not whole:
        return task.open(name, long_videos), None
    if record:
        raise UserError(
            f"The training data has changed since {workdir.path} was trained, and its prepared "
            f"copy is gone, so the run's split {name!r} is not known. Score another split."
        )
    as_then = sides(of_data(holdout.split_train_val_by_count(whole, share), None))
    return task.open(name, long_videos, as_then), None


def of_data(splits: Splits, earlier: RunRecord | None) -> RunRecord:
    """`earlier` is the record of the weights that training goes on from."""
    trained = {
        *holdout.video_identities(splits["train"]),
        *map(tuple, earlier.trained if earlier else ()),
    }
    return RunRecord(
        data={name: split.fingerprint() for name, split in splits.items()},
        trained=sorted(trained),  # type: ignore[type-var]
        validated=holdout.video_identities(splits.get("val")),
    )


def changes(then: RunRecord, now: RunRecord, code: Mapping[str, str]) -> str:
    """Says what has changed since the run was trained, if anything."""
    found = []
    for split in sorted(then.data.keys() & now.data.keys()):
        before, after = then.data[split], now.data[split]
        known = [part for part in _PARTS if part in before and part in after]
        if other := [part for part in known if before[part] != after[part]]:
            found.append(f"the {_PARTS[other[0]]} of the split {split!r}")
    found += [f"the code in {name}" for name in changed_code(then, code)]
    # Another commit of this package opens its runs, but an edit of its models need not.
    last = then.starts[-1] if then.starts else None
    if (
        last
        and last["source"] != versions.model_source_digest()
        and (last["edited"] or versions.uncommitted_diff())
    ):
        found.append("the edits to omnistvg_jax's models")
    return max(hosts.gather(" and ".join(found)))


def refuse(workdir: Workdir, changed: str, *, finished: bool) -> UserError:
    going_on = "" if finished else " To go on with the change, pass --accept-changes."
    return UserError(
        f"Since {workdir.path} was trained, there is a change in {changed}. That run is left as it "
        f"is. Choose another --workdir for a new one; --config.init_from={workdir.path} starts it "
        f"from these weights.{going_on}"
    )


@dataclasses.dataclass(frozen=True)
class Start:
    """One command's part in a run."""

    step: int
    steps: int
    command: Sequence[str]
    changed: str


def write(
    workdir: Workdir,
    record: RunRecord,
    then: RunRecord | None,
    code: Mapping[str, str],
    start: Start,
) -> RunRecord:
    """Keeps the user's code as it is now, and adds the start to the record."""
    found, edits = code_copies.collect_sources(code), versions.uncommitted_diff()
    files = {name: source.content for name, source in found.items()}
    files |= {"omnistvg_jax.diff": edits.encode()} if edits else {}
    digests = {name: source.digest for name, source in found.items()}
    kept = ((workdir.code / name, content) for name, content in files.items())
    is_kept = all(path.exists() and path.read_bytes() == content for path, content in kept)
    if not is_kept and (not then or then.code != digests or start.changed):
        if any(workdir.code.glob("*")):
            outputs.back_up(workdir.code)
        for name, content in files.items():
            storage.write_atomically(workdir.code / name, content)
    commits = {
        name: source.file and versions.git_commit(source.file) for name, source in found.items()
    }
    entry = vars(start) | {
        "command": shlex.join(start.command),
        "date": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "commits": {"omnistvg_jax": versions.git_commit(), **commits},
        "source": versions.model_source_digest(),
        "edited": bool(edits),
        "versions": versions.library_versions(),
    }
    # An attempt that saved nothing has left no trace in the weights.
    earlier = [one for one in then.starts if one["step"] < start.step] if then else []
    lost = [one["changed"] for one in then.starts if one not in earlier] if then else []
    entry["changed"] = " and ".join(dict.fromkeys(filter(None, [*lost, start.changed])))
    record = dataclasses.replace(record, code=digests, starts=[*earlier, entry])
    record.save(workdir.path)
    return record


def of_weights(workdir: Workdir, step: int, checkpoint: str) -> dict[str, Any]:
    """Returns how they were trained, as metrics.json holds it. The best stand for the whole run."""
    if workdir.is_export():
        return workdir.about(step).get("trained", {})
    reached = Checkpoints(workdir.checkpoints).steps()[-1] if checkpoint == "best" else step
    tally, record = workdir.about(reached).get("tally", {}), workdir.record()
    lost = {name: tally.get(name, 0) for name in ("skipped_steps", "dropped_videos")}
    return {"steps": reached, **lost, **(record.summary(reached) if record else {})}
