#!/bin/bash
echo "$USER $LANG"
printf 'µm' | wc --chars
