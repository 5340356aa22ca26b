# The hooks use the tools of the active environment: pip install -e ".[dev]"
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: ruff check --fix --force-exclude, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: ruff format --force-exclude, language: system, types: [python] }
      - { id: clang-format, name: clang-format, entry: clang-format -i, language: system, types_or: [c, c++] }
      - { id: mypy, name: mypy, entry: mypy, language: system, types: [python], pass_filenames: false }
