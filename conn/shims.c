// SPDX-License-Identifier: GPL-2.0

#include <linux/module.h>
#include <linux/nsproxy.h>

#include "shims.h"

struct rdma_cm_id *rs_shim_rdma_create_id(rdma_cm_event_handler handler, void *context)
{
	/* An exiting task has left its namespaces. */
	if (!current->nsproxy)
		return ERR_PTR(-ESRCH);
	return rdma_create_id(current->nsproxy->net_ns, handler, context, RDMA_PS_TCP, IB_QPT_RC);
}

int rs_shim_ib_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr)
{
	int ret = ib_post_recv(qp, wr, NULL);

	/* Some drivers return a positive errno. */
	return -abs(ret);
}

int rs_shim_ib_dma_map_single(struct ib_device *dev, void *bytes, size_t size,
			      enum dma_data_direction dir, u64 *addr)
{
	*addr = ib_dma_map_single(dev, bytes, size, dir);
	return ib_dma_mapping_error(dev, *addr);
}

void rs_shim_ib_dma_unmap_single(struct ib_device *dev, u64 addr, size_t size,
				 enum dma_data_direction dir)
{
	ib_dma_unmap_single(dev, addr, size, dir);
}

void rs_shim_sg_set_buf(struct scatterlist *sg, void *bytes, unsigned int size)
{
	sg_set_buf(sg, bytes, size);
}

struct workqueue_struct *rs_shim_alloc_workqueue(void)
{
	return alloc_workqueue("rdma_rw_rs", WQ_UNBOUND, 0);
}

void rs_shim_module_get(void)
{
	__module_get(THIS_MODULE);
}

void rs_shim_module_put(void)
{
	module_put(THIS_MODULE);
}
