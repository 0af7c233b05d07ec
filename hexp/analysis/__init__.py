"""Analyses over many texts: tables, drivers, the difference between two runs, and phrase interventions."""
