name: slow tests
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - run: sudo apt-get update && sudo apt-get install -y libegl1 libgles2
      - run: pip install tox tox-uv
      - run: tox -e tensorflow -- -m slow
      - run: tox -e jax,torch -- -m "slow and backends"
