"""The fields of a batch, as transformers and its processors name them."""

IGNORED = -100  # a label with no loss
LABELS = ("labels", "shift_labels")
FIRST_LABELS = "first_labels"  # those that a collator left out of `labels`, in their places
TOKEN_KINDS = "mm_token_type_ids"
# Where the samples of a collated row lie.
BOUNDARY_FIELDS = (
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("seq_idx", "seq_lengths"),
)
# The numbers with which `TOKEN_KINDS` marks each kind of media. Text is 0.
IMAGE = 1
VIDEO = 2
AUDIO = 3
# Each kind's fields: first its values, then its grid, and then any others.
MEDIA_KINDS = {
    IMAGE: (
        *("pixel_values", "image_grid_thw", "image_sizes", "pixel_attention_mask"),
        *("spatial_shapes", "image_position_ids"),
    ),
    VIDEO: ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts", "video_position_ids"),
    AUDIO: ("input_features", "", "input_features_mask", "feature_attention_mask"),
}
# Each has one entry per image or patch, not one per token.
MEDIA_FIELDS = tuple(name for names in MEDIA_KINDS.values() for name in names if name)
