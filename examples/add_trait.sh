#!/usr/bin/env bash
# Train a head that predicts one CSV column. MODEL is an encoder or a BEFiT model. Its existing
# weights are not changed.
#
#     examples/add_trait.sh MODEL IMAGE_DIRECTORY LABELS.csv COLUMN OUTPUT_DIRECTORY
set -euo pipefail
model=$1
image_directory=$2
labels_csv=$3
column=$4
output_directory=$5

mivolo embed "$image_directory" --boxes "$labels_csv" --model "$model" \
    --output "$output_directory/embeddings.npz"
mivolo heads --model "$model" --visible "$output_directory/embeddings.npz" \
    --data "$image_directory" --annotations "$labels_csv" --traits "$column" \
    --output "$output_directory/model"
mivolo predict "$image_directory" --crops --boxes "$labels_csv" \
    --model "$output_directory/model" --output "$output_directory/predictions.csv"
