"""`oarlock launch`: one launcher on each host, which starts its ranks and watches the other launchers."""
