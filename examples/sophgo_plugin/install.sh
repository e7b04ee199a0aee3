#!/usr/bin/env bash
# Install TPU-MLIR into a folder (about 3 GB). It needs Linux on x86, and micromamba.
set -euo pipefail
folder=${1:?give a folder, and then set TPU_MLIR_ENV to it}

micromamba create -q -y -p "$folder" -c conda-forge python=3.10 pytorch-cpu pip
"$folder/bin/pip" install -q "tpu-mlir[onnx]==1.30.2" psutil "setuptools<80"
# The wheel's copies of the system's libraries are older than this Python needs.
rm -f "$folder"/lib/python3.10/site-packages/tpu_mlir/lib/third_party/lib{c,m,pthread,stdc++,gcc_s,gomp}.so.*
touch "$folder/installed"
