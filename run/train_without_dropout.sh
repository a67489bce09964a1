#!/usr/bin/env bash
# The variant "none" of the dropout study. dropout_study.sh holds the recipe and lists its settings.
exec bash "$(dirname "$0")/dropout_study.sh" none "$@"
