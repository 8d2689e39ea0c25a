# The cluster files source this before `ray start`. It exports the NAME=VALUE lines of deploy/.env.
# That file is not run as shell: a space in the API keys would unset them, and open the service.
if [ -f ~/moesaic/deploy/.env ]; then
    while IFS= read -r line || [ -n "$line" ]; do
        case $line in
        "") ;;
        [A-Za-z_]*=*) export "${line?}" 2>/dev/null || { echo "deploy/.env has a wrong name." >&2 && exit 1; } ;;
        *) echo "Each line of deploy/.env must be like NAME=VALUE." >&2 && exit 1 ;;
        esac
    done < <(LC_ALL=C sed -E \
        -e '1s/^\xEF\xBB\xBF//; s/^[[:space:]]*(export +)?//; s/(^|[[:space:]])#.*//; s/[[:space:]]+$//' \
        -e "s/^([^= ]*) *= */\1=/; s/^([^=]*)=([\"'])(.*)\2\$/\1=\3/" ~/moesaic/deploy/.env)
fi
