/* A step needs only some of its rows in the end: those that give logits, or one for each input. */
#pragma once

#include "pass.h"

/* Pools each span's rows of the op's buffer, and moves the wanted rows to the buffer's top. */
void select_rows(const step *, const op *);
