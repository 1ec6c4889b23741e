/* SPDX-License-Identifier: GPL-2.0 */
#ifndef MR_TAKER_TAKE_H
#define MR_TAKER_TAKE_H

#include <rdma/ib_verbs.h>

#define CONTEXTS 64

bool all_mrs_are_there(struct ib_qp *qp);

#endif /* MR_TAKER_TAKE_H */
