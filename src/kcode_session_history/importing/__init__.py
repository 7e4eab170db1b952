"""Reads conversations that other programs have saved."""
