"""Asks build backends for a package's metadata, and locks what they need to run."""

from __future__ import annotations

import contextlib
import zipfile
from dataclasses import asdict
from urllib.parse import urlsplit

from rocmimg.errors import BuildError, RefusedError
from rocmimg.plan.context import Context
from rocmimg.plan.lock import Resolution
from rocmimg.plan.packages import Package
from rocmimg.plan.problem import Problem
from rocmimg.plan.refusals import refuse_unwanted, unwanted_names
from rocmimg.plan.releases import locate, open_release, remote_requirements
from rocmimg.plan.stubs import bare_stubs
from rocmimg.plan.uv_output import NoSolutionError
from rocmimg.policy import load_policy
from rocmimg.project.metadata import Metadata
from rocmimg.project.need import Need
from rocmimg.recipe.model import Recipe
from rocmimg.system import storage


def build_env(recipe: Recipe, arch: str | None) -> dict[str, str]:
    """Return the variables for compiling. Without an arch, those that need one are left out."""
    policy = load_policy().build
    if arch is None:
        values = policy.env | recipe.build_env
        return {name: value for name, value in values.items() if "{arch}" not in value}
    values = policy.env | policy.arch_env | recipe.build_env
    return {name: value.replace("{arch}", arch) for name, value in values.items()}


def metadata_of(context: Context, package: Package, lock_as: str | None = None) -> Metadata:
    """Return a package's metadata, running its build backend in the base if nothing else tells.

    The backend's own requirements go into the lock under the name `lock_as`, if that is given.
    """
    if package.static:
        return package.static
    assert package.system
    tools = build_requirements(context, package, lock_as)
    request = {
        "system": asdict(package.system),
        "subdirectory": package.subdirectory,
        "env": build_env(context.recipe, context.arch) | dict(package.env),
    }

    def ask() -> str:
        tree = package.tree
        label = package.name or tree.origin
        context.progress.step(f"Asking the build backend of {label} for its requirements")
        with storage.scratch() as tools_folder:
            context.uv.install_into(tools_folder, [tool.line for tool in tools.packages])
            files = {"tools": tools_folder}
            files |= {f"source/{name}": tree.root / name for name in tree.files}
            answer, output = context.environment.ask("metadata", request, files)
        if answer is None:
            raise BuildError(
                f"the build backend of {label} failed:\n{output}",
                "It ran in the base, without a network. Add what it lacks to `build-requires` or "
                "`build-env`, or state the answer: `requirements` for the project, `version` and "
                "`requires` for a component.",
            )
        return str(answer)

    where = context.environment.key or context.environment.label
    key = storage.digest(package.digest, request, tools.packages, where)
    return Metadata.parse(storage.cached_json("metadata", key, ask))


def requirements_of_release(context: Context, name: str, version: str) -> list[str]:
    """Return the requirements of a release on the index.

    A wheel may be hundreds of megabytes, so only its metadata is fetched if the server allows.
    """
    file = locate(context, f"{name}=={version}")

    def read() -> list[str]:
        if urlsplit(file.url).path.endswith(".whl"):
            with contextlib.suppress(OSError, zipfile.BadZipFile):  # then it is fetched whole
                return remote_requirements(file.url, context.uv.settings)
        return metadata_of(context, open_release(context, name, version, file.sha256)).requires

    key = storage.digest(file.sha256 or file.url, context.environment.key)
    return list(storage.cached_json("requirements", key, read))


def build_requirements(context: Context, package: Package, lock_as: str | None) -> Resolution:
    """Resolve what building a package needs, and put that into the lock under `lock_as`.

    Protected names are left out: whatever torch a package asks to be built with, it gets the
    base's.
    """
    problem = _build_problem(context, package)
    what = f"the build requirements of {package.name or 'the project'}"

    def solve() -> Resolution:
        try:
            pins = context.uv.solve(problem) if problem.roots else {}
        except NoSolutionError as error:
            raise RefusedError(
                f"{what} cannot be met:\n{error}",
                "They must be wheels. Patch its pyproject.toml, "
                "or give a built wheel as a component.",
            ) from error
        added = problem.additions(pins)
        refuse_unwanted(added, lambda name: f"{what} -> {name}", context.recipe.allow_cuda)
        return Resolution(inputs="", packages=context.answers.locked_packages(pins, problem))

    answer = context.answers.reuse_or_solve(what, problem, solve)
    if lock_as:
        context.builds[lock_as] = answer
    return answer


def _build_problem(context: Context, package: Package) -> Problem:
    recipe = context.recipe
    roots = set()
    for line in (*package.build_requires, *recipe.build_requires.get(package.name, [])):
        need = Need.parse(line)
        wanted = context.rules.for_building.decide(need).written
        if wanted and need.applies(context.markers):
            roots.add(str(wanted.unconditional().from_index(wanted.specifier)))
    stubs = bare_stubs(context.rules.fixed_versions)
    return Problem(
        roots=sorted(roots),
        overrides=[f"{stub.name}=={stub.version}" for stub in stubs],
        excludes=sorted(context.rules.dropped),
        stubs=stubs,
        leaves=unwanted_names(recipe.allow_cuda),
        exclude_newer=recipe.exclude_newer,
        wheels_only=True,
    )
