"""Runs the production pipeline over in-memory servers, in virtual time, with faults drawn from one seed."""
