"""The stages that turn one model into a Result, and the Job that they pass on."""
