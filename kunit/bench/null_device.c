// SPDX-License-Identifier: GPL-2.0

#include <linux/netdevice.h>

#include "null_device.h"

struct null_device {
	struct ib_device ib;
	const struct null_profile *profile;
	u32 keys;
};

struct null_pd {
	struct ib_pd ib;
};

struct null_cq {
	struct ib_cq ib;
};

static struct null_device *to_null(struct ib_device *dev)
{
	return container_of(dev, struct null_device, ib);
}

static int query_device(struct ib_device *dev, struct ib_device_attr *attr, struct ib_udata *udata)
{
	const struct null_profile *profile = to_null(dev)->profile;

	attr->device_cap_flags = IB_DEVICE_MEM_MGT_EXTENSIONS;
	attr->kernel_cap_flags = IBK_LOCAL_DMA_LKEY;
	attr->max_qp_wr = SZ_32K;
	attr->max_send_sge = profile->max_send_sge;
	attr->max_sge_rd = profile->max_sge_rd;
	attr->max_sgl_rd = profile->max_sgl_rd;
	attr->max_fast_reg_page_list_len = profile->mr_depth;
	return 0;
}

static int query_port(struct ib_device *dev, u32 port, struct ib_port_attr *attr)
{
	attr->state = IB_PORT_ACTIVE;
	attr->gid_tbl_len = 1;
	attr->max_msg_sz = SZ_1G;
	return 0;
}

static int query_gid(struct ib_device *dev, u32 port, int index, union ib_gid *gid)
{
	memset(gid, 0, sizeof(*gid));
	return 0;
}

static int get_port_immutable(struct ib_device *dev, u32 port, struct ib_port_immutable *immutable)
{
	immutable->gid_tbl_len = 1;
	immutable->core_cap_flags = to_null(dev)->profile->iwarp ? RDMA_CORE_PORT_IWARP :
		RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP | RDMA_CORE_CAP_ETH_AH;
	return 0;
}

static enum rdma_link_layer get_link_layer(struct ib_device *dev, u32 port)
{
	return IB_LINK_LAYER_ETHERNET;
}

static int pd_nothing(struct ib_pd *pd, struct ib_udata *udata)
{
	return 0;
}

static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *attrs)
{
	return 0;
}

static int destroy_cq(struct ib_cq *cq, struct ib_udata *udata)
{
	return 0;
}

static int create_qp(struct ib_qp *qp, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
	qp->qp_num = 2;
	return 0;
}

static int destroy_qp(struct ib_qp *qp, struct ib_udata *udata)
{
	return 0;
}

static int post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	container_of(qp, struct null_qp, ib)->last_chain = wr;
	return 0;
}

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 depth)
{
	struct null_mr *mr = kzalloc(struct_size(mr, page, depth), GFP_KERNEL);

	if (!mr)
		return ERR_PTR(-ENOMEM);
	mr->depth = depth;
	mr->ib.lkey = ++to_null(pd->device)->keys << 8;
	mr->ib.rkey = mr->ib.lkey;
	return &mr->ib;
}

static int dereg_mr(struct ib_mr *mr, struct ib_udata *udata)
{
	kfree(container_of(mr, struct null_mr, ib));
	return 0;
}

static int set_page(struct ib_mr *ib, u64 addr)
{
	struct null_mr *mr = container_of(ib, struct null_mr, ib);

	if (mr->pages == mr->depth)
		return -ENOMEM;
	mr->page[mr->pages++] = addr;
	return 0;
}

static int map_mr_sg(struct ib_mr *mr, struct scatterlist *sg, int nents, unsigned int *offset)
{
	container_of(mr, struct null_mr, ib)->pages = 0;
	return ib_sg_to_pages(mr, sg, nents, offset, set_page);
}

/* Without the rest of the mandatory operations, no consumer takes the device for a real one. */
static const struct ib_device_ops ops = {
	.query_device = query_device,
	.query_port = query_port,
	.query_gid = query_gid,
	.get_port_immutable = get_port_immutable,
	.get_link_layer = get_link_layer,
	.alloc_pd = pd_nothing,
	.dealloc_pd = pd_nothing,
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.create_qp = create_qp,
	.destroy_qp = destroy_qp,
	.post_send = post_send,
	.alloc_mr = alloc_mr,
	.dereg_mr = dereg_mr,
	.map_mr_sg = map_mr_sg,
	INIT_RDMA_OBJ_SIZE(ib_pd, null_pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_cq, null_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, null_qp, ib),
};

struct ib_device *null_device_create(const struct null_profile *profile, struct device *dma)
{
	struct null_device *dev = ib_alloc_device(null_device, ib);
	int ret = 0;

	if (!dev)
		return ERR_PTR(-ENOMEM);
	dev->profile = profile;
	dev->ib.phys_port_cnt = 1;
	dev->ib.num_comp_vectors = 1;
	dev->ib.node_type = profile->iwarp ? RDMA_NODE_RNIC : RDMA_NODE_IB_CA;
	ib_set_device_ops(&dev->ib, &ops);
	/* ib_core takes an iWARP port's state from a netdev. */
	if (profile->iwarp)
		ret = ib_device_set_netdev(&dev->ib, init_net.loopback_dev, 1);
	ret = ret ?: ib_register_device(&dev->ib, "null%d", dma);
	if (ret) {
		ib_dealloc_device(&dev->ib);
		return ERR_PTR(ret);
	}
	return &dev->ib;
}

void null_device_destroy(struct ib_device *dev)
{
	ib_unregister_device(dev);
	ib_dealloc_device(dev);
}
