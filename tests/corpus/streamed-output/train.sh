#!/bin/sh
echo "epoch 1 of 2"
echo "warning: the batch is small" >&2
sleep 3600
echo "epoch 2 of 2"
