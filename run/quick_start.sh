#!/usr/bin/env bash
# Trains a small Qwen3 on the characters of a book, scores it on the last tenth, and generates 500 characters.
#   run/quick_start.sh BOOK [flags of gpt2_pretrain.py]
# Nothing is downloaded. The run goes to a new folder in out/, or to --output_dir. docs/quick_start.md has the results.
set -euo pipefail

recipe=(
    --from_scratch true --dropout_mode none --optimizer muon --lr 1e-2 --warmup 0.05
    --global_batch_size 24 --micro_batch_size 24 --max_steps 250 --log_steps 50 --eval_steps 0
)

fail() {
    echo "error: $1" >&2
    exit 2
}

case ${1:-} in
    -h | --help) exec sed -n '2,4s/^# //p' "$0" ;;
    '' | -*) fail "name a book first: run/quick_start.sh BOOK [flags of gpt2_pretrain.py]" ;;
esac
command -v python >/dev/null || fail "there is no python on the PATH; first do: source run/setup.sh"

# Prints --config_overrides, with an MLP and attention that suit its hidden_size unless it states those too.
widened() {
    local text=${1// /} width heads size
    stated() { [[ ,$text =~ ,$1=([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }
    add() { stated "$1" >/dev/null || text+=",$1=$2"; }
    if width=$(stated hidden_size); then
        size=$(stated head_dim) || size=32
        heads=$(stated num_attention_heads) || heads=$(((width + size - 1) / size))
        add intermediate_size $((2 * width))
        add num_attention_heads "$heads"
        add num_key_value_heads "$heads"
        add head_dim $((width / heads / 2 * 2)) # rotary positions need an even size
        echo "$text"
    else
        echo "$1"
    fi
}

# A few of the trainer's flags also concern the other two commands.
here=$(dirname "$0") output=out/quick_start-$(date +%Y%m%d-%H%M%S) preparing=("$1") overrides=
shift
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
                --block*) preparing+=(--block_size "$2") recipe+=(--block_size "$2") ;;
                --config*) overrides=$2 ;;
            esac
            shift
            ;;
        *) recipe+=("$1") ;;
    esac
    shift
done
# A run that has begun with just these overrides keeps its shape.
if ! [[ -d $output/checkpoints ]] || ! grep -qsF "\"config_overrides\": \"$overrides\"" "$output/run.json"; then
    overrides=$(widened "$overrides")
fi
[[ -z $overrides ]] || recipe+=(--config_overrides "$overrides")

python "$here/vocabulary.py" "${preparing[@]}" --output_dir "$output/start"
python "$here/../gpt2_pretrain.py" --model_name_or_path "$output/start" --output_dir "$output" \
    --train_data "$output/start/train.txt" --valid_data "$output/start/valid.txt" "${recipe[@]}"
if [[ -d $output/final ]]; then # a run that was stopped has none
    python "$here/write.py" --model_name_or_path "$output/final" --prompt $'\n' --max_new_tokens 500 --temperature 0.8
fi
