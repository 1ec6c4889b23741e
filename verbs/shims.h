/* SPDX-License-Identifier: GPL-2.0 */
/* Inline functions and macros of the RDMA headers, in a form that Rust can call. */
#ifndef RDMA_RW_RS_VERBS_SHIMS_H
#define RDMA_RW_RS_VERBS_SHIMS_H

#include <rdma/ib_cm.h>
#include <rdma/rdma_cm.h>

struct rdma_cm_id *rs_shim_rdma_create_id(struct net *net, rdma_cm_event_handler handler,
					  void *context);
__be32 rs_shim_sa_path_get_slid(struct sa_path_rec *rec);
__be32 rs_shim_sa_path_get_dlid(struct sa_path_rec *rec);
int rs_shim_ib_dma_map_single(struct ib_device *dev, void *bytes, size_t size,
			      enum dma_data_direction dir, u64 *addr);
void rs_shim_ib_dma_unmap_single(struct ib_device *dev, u64 addr, size_t size,
				 enum dma_data_direction dir);
void rs_shim_ib_dma_sync(struct ib_device *dev, u64 addr, size_t size, enum dma_data_direction dir,
			 bool for_cpu);
bool rs_shim_ib_device_try_get(struct ib_device *dev);
bool rs_shim_ib_cq_is_pooled(struct ib_cq *cq);
int rs_shim_ib_dma_map_sgtable(struct ib_device *dev, struct sg_table *table,
			       enum dma_data_direction dir);

#endif /* RDMA_RW_RS_VERBS_SHIMS_H */
