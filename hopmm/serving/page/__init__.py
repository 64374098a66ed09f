"""The web page: frames or a video in, a conversation and its pictures out."""
