// SPDX-License-Identifier: GPL-2.0
/* Apart from main.c, so that the file that creates the QP shows no sign of this. */

#include <rdma/mr_pool.h>

#include "take.h"

bool all_mrs_are_there(struct ib_qp *qp)
{
	struct ib_mr *mrs[CONTEXTS];
	int count, i;

	for (count = 0; count < CONTEXTS; count++) {
		mrs[count] = ib_mr_pool_get(qp, &qp->rdma_mrs);
		if (!mrs[count])
			break;
	}
	for (i = 0; i < count; i++)
		ib_mr_pool_put(qp, &qp->rdma_mrs, mrs[i]);
	return count == CONTEXTS;
}
