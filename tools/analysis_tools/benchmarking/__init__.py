"""What the scripts in this folder share. Python finds it beside the script that it runs."""
