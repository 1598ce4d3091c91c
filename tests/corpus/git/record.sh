#!/bin/bash
set -euo pipefail
git config --global user.name analysis
git config --global user.email analysis@example.org
git init --quiet --initial-branch=main settings
cp model.ini settings
git -C settings add model.ini
git -C settings commit --quiet --message "Add the model"
git clone --quiet settings trial
cd trial
git apply ../lower-rate.patch
git diff --numstat
cat model.ini
