"""Holds each dimension in a form whose equal blocks are the split that is wanted."""
