# The hooks run the tools in .env (see `make env`), so their versions match `make lint`.
# "unsupported" is pre-commit's name for a hook whose environment it does not manage.
minimum_pre_commit_version: "4.7.0"
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .env/bin/ruff check --fix --force-exclude
        language: unsupported
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .env/bin/ruff format --force-exclude
        language: unsupported
        types_or: [python, pyi, markdown]
        require_serial: true
      - id: mypy
        name: mypy
        entry: .env/bin/mypy pnode
        language: unsupported
        files: ^(pnode/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .env/bin/lint-imports
        language: unsupported
        files: ^(pnode/.*\.py|pyproject\.toml)$
        pass_filenames: false
