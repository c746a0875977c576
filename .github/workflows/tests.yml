name: tests
on: [push, pull_request]
permissions:
  contents: read
jobs:
  tox:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.14", environments: "lint,types,docs,backends"}
          - {os: ubuntu-latest, python: "3.13", environments: colab}
          - {os: windows-latest, python: "3.14", environments: tensorflow}
          - {os: macos-latest, python: "3.14", environments: tensorflow}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y libegl1 libgles2
      - run: pip install tox tox-uv
      - run: tox -e "${{ matrix.environments }}"
