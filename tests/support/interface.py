"""The public interface as plain data, so that a release's can be compared with today's."""

import dataclasses
import inspect
import json

import typer

import pipeline
from pipeline.cli.app import app


def commands(command=None, name="shardtok"):
    """Each command's arguments, by position, and its flags."""
    command = command or typer.main.get_command(app)
    parameters = {}
    for parameter in command.params:
        facts = {"repeats": parameter.multiple or parameter.nargs != 1}
        if parameter.param_type_name == "argument":
            parameters[f"argument {len(parameters)}"] = facts
            continue
        facts["takes_value"] = not parameter.is_flag
        if (default := _default(parameter)) is not None:
            facts["default"] = default
        parameters |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], facts)
    found = {name: parameters}
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found


def _default(flag):
    """As the help gives it, unless it is a sentence."""
    if flag.is_flag:
        return None
    if flag.default is not None:
        return str(flag.default)
    _, stated, default = (flag.help or "").rpartition(" Default: ")
    return default.removesuffix(".") if stated and " " not in default else None


def signatures():
    """The parameters of each public function, class and method, and of what they return."""
    from pipeline.clip.model import Classification, ClipModel

    things = {name: getattr(pipeline, name) for name in pipeline.__all__}
    found = {name: _parameters(thing) for name, thing in things.items()}
    found["Job"] = [
        [name, "KEYWORD_ONLY", None if field.is_required() else repr(field.default)]
        for name, field in pipeline.Job.model_fields.items()
    ]
    for name, kind in {**things, "ClipModel": ClipModel, "Classification": Classification}.items():
        if inspect.isclass(kind):
            found |= {f"{name}.{key}": value for key, value in members(kind).items()}
    return found


def members(kind):
    """A method's parameters, or [] for an attribute."""
    own = [each for each in kind.__mro__ if each.__module__.startswith("pipeline")]
    names = {name for each in own for name in vars(each)}
    names |= {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    found = {}
    for name in sorted(names):
        is_public = not name.startswith(("_", "model_"))
        if is_public or name in ("__call__", "__iter__", "__len__"):
            member = getattr(kind, name, None)
            found[name] = _parameters(member) if inspect.isroutine(member) else []
    return found


def _parameters(function):
    if inspect.isclass(function) and issubclass(function, Exception):
        return []
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def json_keys(text):
    """Every path of keys in a command's JSON lines. Below `settings` the keys are data."""

    def paths(value, path):
        if isinstance(value, list):
            for each in value:
                yield from paths(each, path)
        elif isinstance(value, dict) and not path.startswith(".settings."):
            for key, each in value.items():
                yield f"{path}.{key}"
                yield from paths(each, f"{path}.{key}")

    return sorted({path[1:] for line in text.splitlines() for path in paths(json.loads(line), "")})
