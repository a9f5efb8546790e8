# Runs the table of op cases on real Core ML and compares it with the simulator. See docs/simulator.md.
name: device

on:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  ops:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test]"
      # These runners are virtual machines, on which only the CPU can be trusted (rule D10).
      - name: List the compute devices
        run: python -c "import coremltools as ct; print(ct.models.MLModel.get_available_compute_devices())"
      - name: Compare Core ML with the simulator
        run: python scripts/validate_ops_on_device.py --output ops.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ops-${{ matrix.os }}
          path: ops.json

  # Builds the Swift package that `inspect --swift DIR` writes, and runs it beside `generate`. See docs/swift.md.
  swift:
    strategy:
      fail-fast: false
      matrix:
        cache: [state, io]
        model:
          - { id: HuggingFaceTB/SmolLM2-135M-Instruct, flags: --chat --prompt, swift: --chat, input: Name a river. }
          - { id: google/flan-t5-small, flags: --prompt, swift: "", input: "Translate English to German: Good morning." }
          - { id: openai/whisper-tiny, flags: --audio, swift: "", input: mil_lower/samples/data/speech.flac }
    runs-on: macos-15
    timeout-minutes: 60
    env:
      INPUT: ${{ matrix.model.input }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[torch]"
      - name: Convert
        run: mil-lower convert ${{ matrix.model.id }} -o m.mlpackage --context 384 --cache ${{ matrix.cache }}
      - name: Build
        run: |
          mil-lower inspect m.mlpackage --swift generation
          swift build -c release --package-path generation
      - name: Test the library
        run: swift test --package-path mil_lower/swift_package/library
      - name: Check the types of the printed Swift
        run: |
          mil-lower inspect m.mlpackage --swift > printed.swift
          swiftc -typecheck printed.swift
      - name: Compare its text with that of generate
        run: |
          generation/.build/release/generate --cpu ${{ matrix.model.swift }} m.mlpackage "$INPUT" > swift.txt
          mil-lower generate m.mlpackage --compute-units CPU_ONLY ${{ matrix.model.flags }} "$INPUT" > python.txt
          diff -w swift.txt python.txt
