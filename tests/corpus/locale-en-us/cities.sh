#!/bin/bash
# Print the cities in dictionary order, each with its number of letters.
sort | while read -r city; do echo "$city ${#city}"; done
