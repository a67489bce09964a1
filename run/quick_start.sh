#!/usr/bin/env bash
# Trains a small Qwen3 on the characters of a book, scores it on the last tenth, and generates 500 characters.
#   run/quick_start.sh [BOOK] [flags of gpt2_pretrain.py]
# With no book it takes the built-in sample. Nothing is downloaded. The run goes to a new folder in out/, or to --output_dir.
set -euo pipefail

recipe=(
    --from_scratch true --dropout_mode none --optimizer muon --muon_momentum 0.8 --weight_decay 0
    --lr 2e-2 --warmup 0.01 --cooldown 0.8 --min_lr 0
    --global_batch_size 24 --micro_batch_size 24 --max_steps 320 --log_steps 40 --eval_steps 0
)

fail() {
    echo "error: $1" >&2
    exit 2
}

book=
case ${1--} in
    -h | --help) exec sed -n '2,4s/^# //p' "$0" ;;
    '') fail "the book's name is empty; give one, or leave it out for the built-in sample" ;;
    -*) ;;
    *) book=$1 && shift ;;
esac
command -v python >/dev/null || fail "there is no python on the PATH; first do: source run/setup.sh"

# Prints --config_overrides with the recipe's shape added. What they state holds, and the rest suits their hidden_size.
shaped() {
    local text=$1 width heads size
    stated() { [[ ,${text// /} =~ [,.]$1=([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }
    add() { stated "$1" >/dev/null || text+=",$1=$2"; }
    if width=$(stated hidden_size); then
        size=$(stated head_dim) || size=32
        heads=$(stated num_attention_heads) || heads=$(((width + size - 1) / size))
        add intermediate_size $((2 * width))
        add num_attention_heads "$heads"
        add num_key_value_heads "$heads"
        add head_dim $((width / heads / 2 * 2)) # rotary positions need an even size
    fi
    add num_key_value_heads 1
    add head_dim 16
    [[ " ${flags[*]}" == *" --block_size"* ]] || add rope_theta 100 # it suits the default window of 64 characters
    echo "${text#,}"
}

# A few of the trainer's flags also concern the other two commands.
here=$(dirname "$0") output='' preparing=() flags=() overrides=
while (($#)); do
    case $1 in
        --output[_-]dir=* | --encoding=* | --block[_-]size=* | --config[_-]overrides=* | --fields=*)
            set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue
            ;;
        --output[_-]dir | --encoding | --block[_-]size | --config[_-]overrides | --fields)
            [[ ${2:-} && $2 != --* ]] || fail "$1 needs a value"
            case $1 in
                --output*) output=$2 ;;
                --encoding | --fields) preparing+=("$1" "$2") ;; # the trainer gets plain text in UTF-8
                --block*) preparing+=(--block_size "$2") flags+=(--block_size "$2") ;;
                --config*) overrides=$2 ;;
            esac
            shift
            ;;
        *)
            if [[ -z $book && ($1 == --train[_-]data* || -f $1) ]]; then
                fail "name the book first, with no flag: run/quick_start.sh BOOK [flags of gpt2_pretrain.py]"
            fi
            flags+=("$1")
            ;;
    esac
    shift
done
[[ $output || " ${flags[*]}" != *" --resume"* ]] || fail "--resume needs the run's folder as --output_dir"
output=${output:-out/quick_start-$(date +%Y%m%d-%H%M%S)}
if [[ " ${flags[*]}" == *" --resume"* && -e $output/metrics.jsonl ]]; then # it keeps its own recipe, shape and text
    recipe=()
    # Its overrides begin with those that it was given. The trainer gets any others, and refuses them.
    grep -qF "\"config_overrides\": \"$overrides" "$output/run.json" || recipe=(--config_overrides "$overrides")
    [[ -z $book ]] || python "$here/vocabulary.py" "$book" "${preparing[@]}" --output_dir "$output/start"
else
    recipe+=(--config_overrides "$(shaped "$overrides")")
    python "$here/vocabulary.py" ${book:+"$book"} "${preparing[@]}" --output_dir "$output/start"
fi

python "$here/../gpt2_pretrain.py" --model_name_or_path "$output/start" --output_dir "$output" \
    --train_data "$output/start/train.txt" --valid_data "$output/start/valid.txt" "${recipe[@]}" "${flags[@]}" &
trainer=$!
# A signal to this script goes on to the trainer, which saves. It also cuts `wait` short, so that is repeated.
trap 'is_signalled=1 && { kill "$trainer" 2>/dev/null || true; }' TERM INT HUP USR1
until is_signalled='' && wait "$trainer"; do
    status=$?
    [[ $is_signalled ]] || exit "$status"
done
trap - TERM INT HUP USR1
if [[ -d $output/final && ! -e $output/STOPPED ]]; then
    python "$here/write.py" --model_name_or_path "$output/final" --prompt $'\n' --max_new_tokens 500 --temperature 0.8
fi
