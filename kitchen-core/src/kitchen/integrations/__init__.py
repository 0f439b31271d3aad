"""Kitchen inside other libraries' models. `import kitchen` loads nothing from here."""
