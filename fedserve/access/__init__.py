"""Who may use a server: its certificates and its enrolled sites, kept in the state directory."""
