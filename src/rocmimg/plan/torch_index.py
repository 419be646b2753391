"""Plans torch for a base that has none."""

from __future__ import annotations

from rocmimg.errors import RefusedError
from rocmimg.plan.lock import Resolution
from rocmimg.plan.resolver import Resolver, additions, refuse_unwanted
from rocmimg.plan.stubs import make_stubs
from rocmimg.plan.uv import NoSolutionError, Problem
from rocmimg.policy import load_policy
from rocmimg.project import findings
from rocmimg.project.findings import Finding
from rocmimg.recipe.model import Recipe
from rocmimg.secrets import without_credentials


def plan_torch(recipe: Recipe, resolver: Resolver) -> Resolution:
    """What turns a base without torch into one with it."""
    assert recipe.torch
    stubs = make_stubs(resolver.uv.inventory, {}, [], {})
    preferences = {stub.name: stub.version for stub in stubs}
    problem = Problem(
        recipe.torch.packages,
        preferences=preferences,
        stubs=stubs,
        leaves=list(load_policy().cuda_only),
        exclude_newer=resolver.cutoff,
        index=recipe.torch.index,
        wheels_only=True,
    )
    index = without_credentials(recipe.torch.index)

    def solve() -> Resolution:
        try:
            pins = resolver.uv.solve(problem)
        except NoSolutionError as error:
            raise RefusedError(
                f"{index} cannot supply [torch]:\n{error}", "Correct `packages` or `index`."
            ) from error
        packages = resolver.locked(pins, problem)
        elsewhere = [
            package.name
            for package in packages
            if not package.index or package.name in load_policy().cuda_only
        ]
        refuse_unwanted(elsewhere, lambda name: f"{index} -> {name}", ())
        rows = [
            Finding(
                findings.ADDED, name, f"{name} {pin.version}", "for [torch], then part of the base"
            )
            for name, pin in additions(pins, problem).items()
        ]
        return Resolution(inputs="", packages=packages, findings=rows)

    return resolver.remembered("[torch]", problem, solve)
