// SPDX-License-Identifier: GPL-2.0

#include "shims.h"

struct rdma_cm_id *rs_shim_rdma_create_id(struct net *net, rdma_cm_event_handler handler,
					  void *context)
{
	return rdma_create_id(net, handler, context, RDMA_PS_TCP, IB_QPT_RC);
}

__be32 rs_shim_sa_path_get_slid(struct sa_path_rec *rec)
{
	return sa_path_get_slid(rec);
}

__be32 rs_shim_sa_path_get_dlid(struct sa_path_rec *rec)
{
	return sa_path_get_dlid(rec);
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

void rs_shim_ib_dma_sync(struct ib_device *dev, u64 addr, size_t size, enum dma_data_direction dir,
			 bool for_cpu)
{
	if (for_cpu)
		ib_dma_sync_single_for_cpu(dev, addr, size, dir);
	else
		ib_dma_sync_single_for_device(dev, addr, size, dir);
}

bool rs_shim_ib_device_try_get(struct ib_device *dev)
{
	return ib_device_try_get(dev);
}

bool rs_shim_ib_cq_is_pooled(struct ib_cq *cq)
{
	return cq->shared;
}

int rs_shim_ib_dma_map_sgtable(struct ib_device *dev, struct sg_table *table,
			       enum dma_data_direction dir)
{
	return ib_dma_map_sgtable_attrs(dev, table, dir, 0);
}
