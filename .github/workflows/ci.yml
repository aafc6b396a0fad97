name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  figures:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: make check-figures

  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      # torch's CUDA libraries need more room than a runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test
