// SPDX-License-Identifier: GPL-2.0
/* A consumer that takes its contexts' MRs itself. It loads only if it finds them all, on siw0. */

#include <linux/inet.h>
#include <linux/module.h>
#include <rdma/rdma_cm.h>

#include "take.h"

static int ignore_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	return 0;
}

static int try_both_ways(struct rdma_cm_id *id, struct ib_pd *pd, struct ib_cq *cq)
{
	const struct ib_qp_init_attr asked = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1,
			 .max_rdma_ctxs = CONTEXTS },
		.qp_type = IB_QPT_RC,
		.port_num = id->port_num,
	};
	struct ib_qp_init_attr attr = asked;
	struct ib_qp *qp;
	bool found;
	int err;

	err = rdma_create_qp(id, pd, &attr);
	if (err)
		return err;
	found = all_mrs_are_there(id->qp);
	rdma_destroy_qp(id);

	attr = asked;
	qp = ib_create_qp(pd, &attr);
	if (IS_ERR(qp))
		return PTR_ERR(qp);
	found &= all_mrs_are_there(qp);
	ib_destroy_qp(qp);
	return found ? 0 : -ENOBUFS;
}

static int try_on_device(struct rdma_cm_id *id)
{
	struct ib_pd *pd = ib_alloc_pd(id->device, 0);
	struct ib_cq *cq;
	int err;

	if (IS_ERR(pd))
		return PTR_ERR(pd);
	cq = ib_alloc_cq(id->device, NULL, 4, 0, IB_POLL_WORKQUEUE);
	err = PTR_ERR_OR_ZERO(cq);
	if (!err) {
		err = try_both_ways(id, pd, cq);
		ib_free_cq(cq);
	}
	ib_dealloc_pd(pd);
	return err;
}

static int __init taker_init(void)
{
	struct sockaddr_in siw = { .sin_family = AF_INET, .sin_addr.s_addr = in_aton("192.0.2.2") };
	struct rdma_cm_id *id;
	int err;

	id = rdma_create_id(&init_net, ignore_event, NULL, RDMA_PS_TCP, IB_QPT_RC);
	if (IS_ERR(id))
		return PTR_ERR(id);
	err = rdma_bind_addr(id, (struct sockaddr *)&siw) ?: try_on_device(id);
	rdma_destroy_id(id);
	return err;
}

static void __exit taker_exit(void)
{
}

module_init(taker_init);
module_exit(taker_exit);
MODULE_DESCRIPTION("Takes the MRs of its own QPs' contexts");
MODULE_LICENSE("GPL");
