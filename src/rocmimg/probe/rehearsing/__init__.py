"""A folder that rehearsals get on their PYTHONPATH."""
