"""Allow-lists of the settings that timm and transformers store with the weights of any model.

An `AllowList` takes a dict of the supported values of each checked setting, and a string of glob
patterns for the settings that may have any value.
"""

from mivolo_jax.convert.settings.allow_list import AllowList

# The keys that `save_pretrained` writes for any model, including the text generation keys that
# older versions of transformers also wrote for image models.
TRANSFORMERS_CONFIG = AllowList(
    {"pruned_heads": [{}], "is_encoder_decoder": [False], "is_decoder": [False]},
    """
    model_type architectures transformers_version _* name_or_path dtype torch_dtype torchscript
    use_bfloat16 tf_legacy_loss id2label label2id num_labels problem_type finetuning_task
    task_specific_params output_* return_dict* chunk_size_feed_forward gradient_checkpointing
    attn_implementation initializer_range *dropout* drop_path_rate tie_* add_cross_attention
    cross_attention_hidden_size out_features out_indices stage_names
    *_token_id tokenizer_class prefix padding max_length min_length do_sample use_cache
    early_stopping num_beams num_beam_groups num_return_sequences temperature top_k top_p typical_p
    *_penalty *no_repeat_ngram_size bad_words_ids remove_invalid_values *suppress_tokens
    """,
)

# The keys of transformers' preprocessor_config.json.
IMAGE_PROCESSOR = AllowList(
    {
        "do_resize": [True],
        "do_pad": [False],
        "data_format": ["channels_first"],
        "input_data_format": ["channels_last"],
    },
    """
    image_processor_type feature_extractor_type processor_class _* size default_to_square resample
    do_center_crop crop_size crop_pct do_rescale rescale_factor do_normalize image_mean image_std
    do_convert_rgb do_reduce_labels reduce_labels pad_size return_tensors device disable_grouping
    image_seq_length
    """,
)

# The keys of timm's `pretrained_cfg`, which describes the preprocessing and the source of a model.
TIMM_PRETRAINED_CONFIG = AllowList(
    unchecked_names="""
    input_size fixed_input_size interpolation crop_pct crop_mode mean std label_names labels
    architecture tag url file hf_hub* source custom_load test_* min_input_size pool_size num_classes
    label_offset label_descriptions first_conv classifier license description origin_url paper_*
    notes
    """,
)

# The top level of timm's config.json. An older format has the keys of `pretrained_cfg` here, and
# transformers adds its own keys when it saves a timm model.
TIMM_CONFIG = (
    TRANSFORMERS_CONFIG
    | TIMM_PRETRAINED_CONFIG
    | AllowList(
        {"do_pooling": [True]}, "pretrained_cfg model_args global_pool num_features layer_norm_eps"
    )
)

# The arguments of `timm.create_model` and of every model's constructor.
TIMM_MODEL_ARGUMENTS = AllowList(
    {"features_only": [False]},
    """
    num_classes img_size *drop_rate drop_path_rate drop_block_rate drop_connect_rate pretrained*
    cache_dir checkpoint_path scriptable exportable no_jit device dtype out_indices
    """,
)

# The options of timm's train.py. The loader reads the options from `model` to `interpolation`, and
# validates them separately. The later ones do not affect inference.
TIMM_TRAINING_ARGUMENTS = AllowList(
    {"task": ["classification", "multilabel"], "naflex_loader": [False]},
    """
    model model_kwargs pretrained_cfg_overlay gp img_size input_size crop_* mean std interpolation
    config sweep_* data data_dir dataset* train_* val_* validation_* class_* input_key target_*
    pretrained pretrained_path initial_checkpoint resume no_* num_classes *batch_size *workers
    channels_last fuser grad_* fast_norm head_init_* torch* aot_autograd dynamo* device* *amp amp_*
    model_dtype synchronize_step *rank distributed world_size num_gpu prefetcher pin_mem
    opt opt_* momentum weight_decay clip_* layer_decay* sched* lr lr_* warmup_* min_lr *epochs
    epoch_repeats start_epoch stop_epoch decay_* scale ratio hflip vflip color_jitter* *_prob aa
    aug_* loss* *_loss *_loss_* bce_* jsd asl_* poly_* twoway_* db_* reprob remode recount resplit
    mixup* cutmix* smoothing drop drop_* bn_momentum sync_bn dist_bn split_bn model_ema* *seed
    worker_seeding log_* recovery_interval checkpoint_* save_* output* experiment eval_metric
    multilabel_threshold tta use_multi_epochs_loader wandb_* naflex_* kd_*
    """,
)

# The keys of the original MiVOLO. They occur as options of modified copies of timm's train.py, and
# in the config files that `mivolo export` writes.
AGE_SETTINGS = AllowList(unchecked_names="min_age max_age avg_age no_gender only_age with_persons*")
