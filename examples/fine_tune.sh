#!/usr/bin/env bash
# Fine-tune on your own CSV, evaluate, and export. The exports need the `torch` and `onnx` extras.
# If training is interrupted, run the same command to resume it.
#
#     examples/fine_tune.sh IMAGE_DIRECTORY TRAIN.csv TEST.csv OUTPUT_DIRECTORY [--config.KEY=VALUE ...]
set -euo pipefail
image_directory=$1
train_csv=$2
test_csv=$3
output_directory=$4
shift 4
run_directory=$output_directory/run

mivolo train --config "$(dirname "$0")/../configs/finetune_mivolo_v2.py" --workdir "$run_directory" \
    --config.data.path="$image_directory" --config.data.annotations="$train_csv" "$@"
mivolo eval --model "$run_directory/best" --data "$image_directory" --annotations "$test_csv" \
    --output "$output_directory/report"
mivolo export "$run_directory/best" "$output_directory/model.pth.tar" --format torch
mivolo export "$run_directory/best" "$output_directory/model.onnx" --format onnx
