"""The recipe's JSON Schema, for editors."""

from __future__ import annotations

import ast
import inspect
import itertools
from typing import Any

from rocmimg.recipe import model


def json_schema() -> dict[str, Any]:
    schema, docstrings = model.Recipe.model_json_schema(), _field_docstrings()
    for name, table in {"Recipe": schema, **schema["$defs"]}.items():
        for owner in reversed(getattr(model, name).__mro__):
            for key, text in docstrings.get(owner.__name__, {}).items():
                table["properties"][key]["description"] = text
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _field_docstrings() -> dict[str, dict[str, str]]:
    """By class and key. pydantic can read them too, but it would do so at every start of the tool."""
    return {
        table.name: {
            ast.unparse(field.target).replace("_", "-"): inspect.cleandoc(
                ast.literal_eval(after.value)
            )
            for field, after in itertools.pairwise(table.body)
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
        }
        for table in ast.parse(inspect.getsource(model)).body
        if isinstance(table, ast.ClassDef)
    }
