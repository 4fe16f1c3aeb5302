#!/bin/sh
# cached_cc.sh FOLDER COMPILER ARGUMENTS...
# A C compiler that remembers its results in a folder, so that a run's many processes build each source once.
folder=$1
shift
case " $* " in *" -x c - "*) ;; *) exec "$@" ;; esac  # Triton calls $CC too
source=$(mktemp "$folder/source.XXXXXX")
cat > "$source"
for argument; do
    [ "$previous" = -o ] && output=$argument || others="$others $argument"
    previous=$argument
done
kept=$folder/$(echo "$others" | cat - "$source" | sha256sum | cut -c 1-32)
if [ ! -e "$kept" ]; then
    "$@" < "$source" || exit
    cp "$output" "$source" && mv "$source" "$kept"
else
    cp "$kept" "$output" && rm "$source"
fi
