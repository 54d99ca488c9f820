from tensorserve.cli import app

app()
