#!/bin/bash
sed 's/.*/\U&/' words.txt >résultat.txt
