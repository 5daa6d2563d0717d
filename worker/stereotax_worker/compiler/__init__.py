"""Compiles an experiment's spec to chunks: tables of cells, edits and vectors for the engine.

1. `texts`, `prompt_batches`, `prompts`, `span_keys`: prompts become a table of tokens.
2. `edit_lowering`, `vector_sources`: edits become ops that do not depend on the prompt.
3. `conditions`, `position_resolver`: selectors become positions, once for each prompt layout.
4. `cells`, `cell_templates`, `cost_model`, `ordering`: cells are costed, and ordered for sharing.
5. `vector_evaluator`, `donors`: vectors are evaluated, each donor running once for all of them.
6. `chunking`, `edit_table_builder`, `vector_table`: consecutive cells become a chunk's payload.

This takes O(prompts + layouts × conditions) Python calls. What is done for each cell is array code.
"""
