# shellcheck shell=bash
# The card offers its button once connection.yml exists, and that file is written after this.
until port_answers; do
    kill -0 "$SCRIPT_PID" 2>/dev/null || { echo "Jupyter did not start. See jupyter.log."; clean_up 1; }
    sleep 0.5
done
